"""How do the figures move over time, and between releases?"""
