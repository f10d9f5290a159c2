"""The Streamlit dashboard. A page asks the analysis package for a table and draws it."""
