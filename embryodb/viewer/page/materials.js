// Shaders. Colours pass through as sRGB, so a cell has the colour of its legend where it faces the light.
"use strict";

/** The same geometry is drawn twice: first its solid cells, and then those of glass. */
function cellMaterial(glass) {
  return new THREE.ShaderMaterial({
    transparent: glass,
    depthWrite: !glass,
    vertexShader: `
      attribute vec4 tint;
      varying vec4 shade;
      varying vec3 facing;
      void main() {
        mat4 place = modelViewMatrix;
        #ifdef USE_INSTANCING
          place *= instanceMatrix;
        #endif
        shade = tint;
        facing = normalize(transpose(inverse(mat3(place))) * normal);
        gl_Position = (tint.a < 1.0) == ${glass} ? projectionMatrix * place * vec4(position, 1) : vec4(2, 2, 2, 1);
      }`,
    fragmentShader: `
      varying vec4 shade;
      varying vec3 facing;
      void main() {
        vec3 towards = normalize(facing);
        float light = dot(towards, normalize(vec3(-0.35, 0.5, 0.8)));
        float edge = 1.0 - abs(towards.z);
        vec3 lit = shade.rgb * (0.68 + 0.34 * light) * (1.0 - 0.4 * pow(edge, 3.0));
        lit += 0.16 * pow(max(light, 0.0), 24.0);
        gl_FragColor = ${glass} ? vec4(shade.rgb * (0.95 - 0.35 * edge), shade.a * (0.22 + 1.1 * edge * edge)) : vec4(lit, 1);
      }`,
  });
}

const MATERIALS = {
  solid: cellMaterial(false),
  glass: cellMaterial(true),
  match: new THREE.LineBasicMaterial({ color: 0x1f2530 }),
  trail: new THREE.ShaderMaterial({
    vertexShader: `
      attribute vec4 tint;
      varying vec3 shade;
      void main() {
        shade = tint.rgb;
        gl_Position = projectionMatrix * modelViewMatrix * vec4(position, 1);
      }`,
    fragmentShader: "varying vec3 shade; void main() { gl_FragColor = vec4(shade, 1); }",
  }),
  slice: new THREE.ShaderMaterial({
    side: THREE.DoubleSide,
    uniforms: { gain: { value: 1 }, pixels: { value: null } },
    vertexShader: `
      varying vec2 place;
      void main() {
        place = uv;
        gl_Position = projectionMatrix * modelViewMatrix * vec4(position, 1);
      }`,
    fragmentShader: `
      // A grey rim tells one dark plane from another.
      uniform sampler2D pixels;
      uniform float gain;
      varying vec2 place;
      void main() {
        vec2 inside = min(place, 1.0 - place) / fwidth(place);
        gl_FragColor = vec4(vec3(min(inside.x, inside.y) < 1.5 ? 0.55 : gain * texture(pixels, place).r), 1);
      }`,
  }),
};
