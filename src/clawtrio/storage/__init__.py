"""Everything that outlives the process, behind one interface."""
