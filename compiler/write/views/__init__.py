"""A graph as JSON, as a picture and as a page. Text from the model stays text in each."""
