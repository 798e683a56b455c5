"""What the panels of one dashboard share: the view, the results so far, and the ways to change them."""
