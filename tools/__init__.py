"""Scripts for developers. The package never imports them."""
