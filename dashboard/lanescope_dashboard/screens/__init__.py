"""One module for each page, with a `show(traffic)`. Streamlit reserves the folder name `pages`."""
