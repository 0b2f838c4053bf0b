"""Pure generation of units, the dispatcher, bindings and packages."""
