/* Compares each CRC that the CPU chooses with the portable one, at every size and alignment. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "exports.h"

void crc32c_init(void);
int crc32c_methods(void);
uint32_t crc32c_by(int index, const char *data, size_t size);

int main(void)
{
    static uint8_t noise[4200];
    int wrong = 0;

    for (size_t at = 0; at < sizeof noise; at++)
        noise[at] = random();
    crc32c_init();
    for (size_t size = 0; size < sizeof noise - 8; size += size < 300 ? 1 : 37)
        for (const uint8_t *start = noise; start < noise + 8; start++) {
            for (enum ib_crc kind = IB_ICRC; kind <= IB_VCRC; kind++)
                wrong +=
                    ib_crc(kind, size, start, size) != ib_crc_portable(kind, size, start, size);
            wrong += crc32c_by(crc32c_methods() - 1, (const char *)start, size) !=
                     crc32c_by(0, (const char *)start, size);
        }
    printf("%d wrong, %08x\n", wrong, ib_crc(IB_ICRC, 0, (const uint8_t *)"123456789", 9));
}
