"""Results by their actions and observed inputs. Workers use it too, so it keeps to the standard library."""
