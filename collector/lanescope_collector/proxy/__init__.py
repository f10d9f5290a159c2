"""A pass-through server between a program and its model provider, which records each call."""
