"""Reading and writing of image files, masks and point spread functions."""
