"""Matrix products, with their prologues and epilogues."""
