"""A few sentences in several languages, written for these tests by a language model."""

from tests.support.sample import write_csv

NOT_ENGLISH = {
    "German": [
        "Nach Angaben von Siemens werden im kommenden Jahr rund tausend Stellen gestrichen.",
        "Anna Weber wohnt seit drei Jahren in Hamburg und arbeitet dort als Ärztin in einem großen Krankenhaus.",
        "Der Vertrag kann von beiden Seiten mit einer Frist von vier Wochen schriftlich gekündigt werden.",
        "Wir haben gestern lange auf den Zug gewartet, aber er ist leider nicht gekommen.",
    ],
    "French": [
        "Selon la direction de Renault, près de mille emplois seront supprimés l'année prochaine.",
        "Marie Dupont habite à Lyon depuis trois ans et travaille comme médecin dans un grand hôpital.",
        "Le contrat peut être résilié par chacune des parties avec un préavis de quatre semaines.",
        "Nous avons attendu le train pendant longtemps hier soir, mais il n'est jamais arrivé.",
    ],
    "Spanish": [
        "Según la dirección de Telefónica, cerca de mil empleos serán eliminados el próximo año.",
        "María García vive en Sevilla desde hace tres años y trabaja como médica en un gran hospital.",
        "El contrato puede ser rescindido por cualquiera de las partes con un aviso de cuatro semanas.",
        "Ayer esperamos el tren durante mucho tiempo, pero nunca llegó.",
    ],
    "Dutch": [
        "Volgens de directie van Philips verdwijnen er volgend jaar ongeveer duizend banen.",
        "Anna de Vries woont sinds drie jaar in Utrecht en werkt daar als arts in een groot ziekenhuis.",
        "De overeenkomst kan door beide partijen met een termijn van vier weken worden opgezegd.",
        "We hebben gisteren lang op de trein gewacht, maar hij is helaas niet gekomen.",
    ],
    "Russian": [
        "Правительство в среду представило в Москве законопроект, который должен ускорить строительство жилья.",
        "По словам руководства Газпрома, в следующем году будет сокращено около тысячи рабочих мест.",
        "Анна Иванова уже три года живёт в Казани и работает врачом в большой больнице.",
        "Вчера мы долго ждали поезд, но он так и не пришёл.",
    ],
    "Thai": [
        "รัฐบาลเสนอร่างกฎหมายใหม่ที่กรุงเทพมหานครเมื่อวันพุธ เพื่อเร่งการก่อสร้างที่อยู่อาศัย",
        "สมชายอาศัยอยู่ที่เชียงใหม่มาสามปีแล้ว และทำงานเป็นแพทย์ในโรงพยาบาลขนาดใหญ่",
        "เมื่อวานเรารอรถไฟนานมาก แต่รถไฟไม่มา",
    ],
    "Chinese": [
        "政府星期三在北京提出了一项新法案，以加快住房建设。",
        "据华为管理层称，明年将裁减约一千个工作岗位。",
        "王小明在上海住了三年，在一家大医院当医生。",
        "昨天我们等了很久的火车，但是它一直没有来。",
    ],
}
JARGON = {
    "code": [
        "def load_cfg(pth): return yaml.safe_load(open(pth).read())",
        "for idx, tok in enumerate(toks): buf.append(tok.strip().lower())",
        "SELECT usr_id, COUNT(*) FROM txn_log WHERE amt > 100 GROUP BY usr_id",
        "kubectl get pods -n prod | grep nginx | awk '{print $1}' | xargs kubectl logs",
        "const el = document.querySelector('#nav'); el.addEventListener('click', onClick);",
    ],
    "clinic": [
        "pt c/o sob x3d , hx copd chf htn , on lisinopril metoprolol furosemide",
        "amoxicillin 500 mg po tid , ibuprofen 400 mg prn pain",
        "dx acute cholecystitis ; laparoscopic cholecystectomy scheduled tomorrow",
        "abd soft nontender , no hepatosplenomegaly , lungs clear bilaterally",
        "atorvastatin 40 mg qhs , metformin 1000 mg bid , warfarin held",
    ],
}


def write_tagged(path, texts):
    """Each text's first word is an entity."""
    return write_csv(path, [(words, ["B-PER", *"O" * (len(words) - 1)]) for words in map(str.split, texts)])
