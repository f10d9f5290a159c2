"""The demo's traffic. Simulated spans say so in their resource, and every view carries that flag."""
