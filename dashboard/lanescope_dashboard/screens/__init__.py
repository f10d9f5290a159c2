"""Each page is a module with a function `show(traffic)`. Streamlit reserves the folder name `pages`."""
