"""Building blocks of semi-supervised methods: the teacher, its warm-up, pseudo-label filtering and copy-paste."""
