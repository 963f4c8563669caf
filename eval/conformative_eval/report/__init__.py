"""Results for people: tables, figures and a page that opens offline."""
