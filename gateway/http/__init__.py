"""KServe v2 over HTTP, with the routes for jobs."""
