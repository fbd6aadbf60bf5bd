"""One model over several processes or machines."""
