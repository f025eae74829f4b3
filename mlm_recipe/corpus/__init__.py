"""Files or a Hub data set become memory-mapped tokens that keep their boundaries."""
