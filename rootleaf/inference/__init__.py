"""Using trained weights: loading, prediction, import and export."""
