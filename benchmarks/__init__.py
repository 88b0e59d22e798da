"""Speed, memory and accuracy of jaxlik, measured beside other libraries."""
