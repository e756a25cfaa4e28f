"""Reading each kind of file, frame and array as a `Table`."""
