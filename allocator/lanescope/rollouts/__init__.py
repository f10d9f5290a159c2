"""Which policy each conversation gets, and the files that say so."""
