"""Records a finished request of another program on its way to the provider, and fits it to a policy."""
