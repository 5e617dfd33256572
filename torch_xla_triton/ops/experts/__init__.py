"""Matrix products over groups of rows, as a mixture of experts needs them."""
