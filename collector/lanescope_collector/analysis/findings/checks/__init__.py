"""Each module here checks one topic: it declares its `KINDS` of finding, and `check(traffic)` yields the findings.

The modules are discovered automatically, so a new one needs no registration.
"""
