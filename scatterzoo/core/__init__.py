"""What models and data share: the task interface, file readers and the weights format."""
