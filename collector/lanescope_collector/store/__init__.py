"""Delta tables of Parquet files, and the SQL views over them."""
