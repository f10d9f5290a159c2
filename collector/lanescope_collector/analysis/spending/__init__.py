"""Where did the tokens and dollars go?"""
