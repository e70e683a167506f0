//! Loads, pins and attaches Fairlead's programs, and owns its maps, links and routes.
