"""How a GPU's memory is divided: estimated for `plan`, and settled at a start."""
