"""A small neural network, learned out of core: shuffle the rows, scale them, choose the settings, and descend."""
