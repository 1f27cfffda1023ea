"""From a series and the options to draws of the parameters, and to what follows from them."""
