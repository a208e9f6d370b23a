"""A rank's side of the prefill/decode split: blocks move from one server's host memory to another's."""
