"""Ordinary text, on which a model is checked and the loss from int8 is measured."""

SENTENCES = (
    "The train to Lisbon leaves at half past nine, but the tickets sold out last week.",
    "How long should bread rise before it goes into the oven?",
    "Prices rose 3.2% in March, the central bank said on Tuesday, faster than it had expected.",
    "Thanks, that worked!",
    "She practised the violin every evening, although the neighbours had asked her to stop.",
    "Photosynthesis turns light, water and carbon dioxide into sugar and oxygen.",
    "I would not stay at this hotel again: the room was cold and nobody answered the phone.",
    "best way to remove coffee stains from a wool carpet",
    "The court ruled that the contract was void, since one party had never signed it.",
    "After the update, the app crashes whenever I open a file larger than 2 GB.",
    "Canada beat Sweden 4-3 in overtime to reach the final.",
    "A small, funny and unexpectedly moving film about two brothers and a broken boat.",
    "Take one tablet twice a day with food, and see a doctor if the fever lasts.",
    "The Nile flows north through Sudan and Egypt, and reaches the sea near Alexandria.",
    "Could you send me the slides before Friday's meeting?",
    "Most of the old town burned down in the seventeenth century. What stands today was rebuilt "
    "in stone, on wider streets, by merchants who had grown rich on timber, salt and herring.",
)
