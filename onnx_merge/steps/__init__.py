"""The steps of the pipeline. Each joins the graph, the runtime and a method."""
