"""Where rows are stored. A source maps a function over its blocks and adds the results in order."""
