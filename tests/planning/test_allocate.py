"""Allocation, against brute force."""

import itertools

import numpy as np
import pytest

from onnx_merge.costs.counts import price_params
from onnx_merge.costs.offers import Offer
from onnx_merge.costs.terms import Cost, Term
from onnx_merge.planning import allocate


@pytest.mark.parametrize("share", [0.1, 0.3, 0.7])
def test_allocation_is_near_the_best(share):
    widths = np.arange(1, 17)
    offers = [Offer(widths) for _ in range(3)]
    for offer, weight in zip(offers, (1, 10, 0.1)):
        offer.loss = weight * (16 / widths - 1)
    unit = [{at: 1 / 16} for at in range(3)]
    cost = Cost(np.full(3, 16), [Term(100, unit[0], {}), Term(256, unit[0], unit[1]), Term(256, unit[1], unit[2])])
    limit = share * cost.whole
    chosen = allocate.within_budget([allocate.Limit(price_params(cost, offers, [widths] * 3), limit)])
    choices = map(np.array, itertools.product(range(16), repeat=3))
    best = min(allocate.loss_at(offers, choice) for choice in choices if cost(widths[choice]) <= limit)
    assert cost(widths[chosen]) <= limit
    assert allocate.loss_at(offers, chosen) <= 1.15 * best
