// RUN: mlgraph opt %s -p mlg-preallocate | filecheck %s

builtin.module attributes {mlg.stage = #mlg_tensor.text<"buffered">} {
  // The third buffer takes the first one's place, so two slots of 448 bytes are enough.
  // CHECK: frame = [896, 0], peak = [896, 0]
  // CHECK: %a = mlg_buffer.temporary {offset = [[SLOT:\d+]], live = [0, 1]}
  // CHECK: %c = mlg_buffer.temporary {offset = [[SLOT]], live = [2, 3]}
  mlg_buffer.procedure {symbol = "main", roles = ["argument", "result"], names = ["x", "0"], structure = "0"} do (%x: buffer<f32[100] on cpu>, %y: buffer<f32[100] on cpu>) {
    %a = mlg_buffer.temporary : buffer<f32[100] on cpu>
    mlg_buffer.copy(%x, %a) {why = ""}
    %b = mlg_buffer.temporary : buffer<f32[100] on cpu>
    mlg_buffer.copy(%a, %b) {why = ""}
    %c = mlg_buffer.temporary : buffer<f32[100] on cpu>
    mlg_buffer.copy(%b, %c) {why = ""}
    mlg_buffer.copy(%c, %y) {why = ""}
  }
}
