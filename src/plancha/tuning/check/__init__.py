"""`plancha check`: a back end on the user's own hardware, with no model and no network."""
