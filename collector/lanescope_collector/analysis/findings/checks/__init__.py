"""Each module here declares some `KINDS` of finding and has a `check(traffic)` that yields them. No other source lists them."""
