"""Reading any buffer as a view: an address, a layout and an owner."""
