"""Inputs made up from the model, for a run with no data or too little."""
