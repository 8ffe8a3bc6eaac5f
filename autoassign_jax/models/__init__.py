"""The network: ResNet, FPN, the head, and the `AutoAssign` module that joins them."""
