"""A module for each page. It gathers what its template shows; changes go through the API."""
