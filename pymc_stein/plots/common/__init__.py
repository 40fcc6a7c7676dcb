"""Layout, element selection, labels and backend adapters shared by the plots."""
