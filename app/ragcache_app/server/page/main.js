import { startChat } from "./chat.js";
import { showDocuments, startDocuments } from "./documents.js";
import { showFigures } from "./figures.js";

const refresh = () => Promise.all([showDocuments(), showFigures()]);

startChat(refresh);
startDocuments(refresh);
addEventListener("focus", refresh);
refresh();
