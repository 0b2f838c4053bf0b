"""What a build leaves besides its objects: receipts, learned costs, its journal and its history."""
