"""The status page and the API's page: their files, and the data that each asks for."""
