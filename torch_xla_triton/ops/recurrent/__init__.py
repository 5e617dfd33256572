"""`nn.RNN`, `nn.GRU` and `nn.LSTM` as loops, and the packed sequences that they take."""
