"""The work of `autoassign predict`: from files of images and videos to results, pictures and pre-labels."""
