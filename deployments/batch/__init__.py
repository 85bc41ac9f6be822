"""`omni batch`: a file of requests in, a folder of Parquet parts out."""
