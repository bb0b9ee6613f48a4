"""One replica of a model, as this rank sees it. Nothing here communicates."""
