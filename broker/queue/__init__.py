"""A model's queues: admitting requests, taking and answering them, and recovering them."""
