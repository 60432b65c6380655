"""The public functions: they check arguments, promote dtypes and label the axes."""
